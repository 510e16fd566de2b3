"""Amaranth components, the planner, Verilog emission and co-simulation."""
