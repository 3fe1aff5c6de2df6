"""Parses rows into API calls, whichever tool wrote them. Nothing here knows what a server does."""
