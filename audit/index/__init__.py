"""The on-disk index of the audited text: documents, chunks, secret occurrences and token scores."""
