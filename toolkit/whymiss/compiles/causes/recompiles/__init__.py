"""Why a frame compiled again, from its failed guards and all else that differs."""
