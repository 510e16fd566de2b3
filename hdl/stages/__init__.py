"""One streaming stage for each primitive of a Program."""
