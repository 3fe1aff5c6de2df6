"""A frame's bytecode as plain data, and its decompiled source."""
