"""The processes of `dropserve serve`: a supervisor and its workers."""
