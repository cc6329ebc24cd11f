from ling.cache.manager import BlockTable, KVCacheManager

__all__ = ["BlockTable", "KVCacheManager"]
