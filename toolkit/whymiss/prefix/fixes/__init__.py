"""What each fix would gain, measured by replaying the log with it."""
