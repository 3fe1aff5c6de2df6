"""Lays out the sections and charts of the prefix cache's reports."""
