"""The only code that touches torch's private APIs. A new torch release breaks here first."""
