from ling.cache.manager import ON_HOST, BlockTable, KVCacheManager

__all__ = ["ON_HOST", "BlockTable", "KVCacheManager"]
