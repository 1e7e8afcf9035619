"""Request bodies: their limits, their memory and their decoding."""
