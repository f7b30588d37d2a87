"""What a block of rows is, and how arrays, tables and grids become one."""
