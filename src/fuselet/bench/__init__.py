"""The benchmark behind `fuselet bench`. To add to it, put one file in `suites/`."""
