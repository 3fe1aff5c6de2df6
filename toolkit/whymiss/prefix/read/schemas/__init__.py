"""Rows as exchanges, whichever tool wrote them. Nothing here knows what a server does."""
