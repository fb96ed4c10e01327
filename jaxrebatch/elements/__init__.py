"""Elements, their specs, and the blocks of many elements that travel between stages."""
