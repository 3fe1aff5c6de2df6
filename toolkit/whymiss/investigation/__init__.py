"""Recognise and read a folder of a server's files, and join them into one report."""
