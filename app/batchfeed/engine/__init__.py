"""The awaitable queue, and the registry of queues."""
