"""What runs in a worker process.

A job is an async context manager that takes the runtime and its options, and gives an async
function. The worker calls that function for each request, and sends back what it returns.
"""
