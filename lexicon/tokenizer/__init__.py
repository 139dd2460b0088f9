"""Text to token ids: our tokenizers and the baselines, their shards, and their files for other libraries."""
