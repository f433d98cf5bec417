"""Schedules graphs that hold products: their stages, their operands and their epilogues."""
