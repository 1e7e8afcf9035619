"""Every spec and status document, as pydantic models."""
