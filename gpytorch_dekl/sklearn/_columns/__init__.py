"""From a user's table, in any library and of any dtypes, to one float64 number a cell."""
