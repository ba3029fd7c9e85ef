"""Loading of checkpoints and adapters, and the patches that run each architecture on a token trie."""
