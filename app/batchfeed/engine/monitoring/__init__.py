"""What a server measures of its queues, and what it concludes from that."""
