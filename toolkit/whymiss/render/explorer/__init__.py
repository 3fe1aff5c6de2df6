"""The compile explorer: its plain data, and the scripts that draw it in a widget or in a page."""
