"""The store that servers share: Valkey, or Valkey Cluster. docs/cluster.md describes the keys."""
