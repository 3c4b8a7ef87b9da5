"""Run-time checks: assertions on traced values, and what a failed one does: raise, poison the result, or set a flag."""
