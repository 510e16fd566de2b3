"""Number formats, the float Graph, the Plan and the integer Program. Imports nothing else of bittrue."""
