"""Wrap torch's private APIs, which no other code may use. A new release breaks here first."""
