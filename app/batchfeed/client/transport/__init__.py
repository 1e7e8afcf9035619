"""The backend over HTTP, and the blocking and asyncio transports beneath it."""
