"""What `ling chat` and `ling run` are made of."""
