"""The prefix cache, as plain data: requests, rules, pool, causes and tree."""
