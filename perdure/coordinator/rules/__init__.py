"""The rules: a state and an input produce events, tasks, replies and deadlines, without I/O.

A `completed_event_id` parameter is the id of the `DecisionTaskCompleted` that a decision follows.
"""
