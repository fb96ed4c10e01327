"""From host batches to sharded arrays: row layout, lanes, agreement between hosts, placement."""
