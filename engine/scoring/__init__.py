"""The teacher-forced pass: on the trie, layer by layer, or through transformers."""
