"""How `batchfeed load` goes on where an earlier run stopped, from what the queue alone remembers."""
