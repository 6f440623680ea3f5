"""The only code that knows asyncpg's connection, trio-asyncio or protocol bytes."""
