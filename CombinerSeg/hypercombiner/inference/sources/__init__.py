"""The implementations of `EvidenceSource`. Code outside this package uses only the protocol."""
