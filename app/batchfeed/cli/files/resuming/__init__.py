"""How `batchfeed load` goes on where an earlier run stopped, using only what the queue remembers."""
