"""The calls that trio_pgpool and asyncpg's pool spell alike."""


class CommonCalls:
    def __init__(self, dsn, pool, notifications):
        self.dsn, self.pool, self.notifications = dsn, pool, notifications
        self.fetch, self.fetchrow, self.fetchval = pool.fetch, pool.fetchrow, pool.fetchval
        self.execute, self.executemany = pool.execute, pool.executemany
        self.fetchmany = pool.fetchmany

    async def copy_records(self, names, rows):
        await self.pool.copy_records_to_table("sink", records=rows, columns=names)

    async def copy_in(self, names, data):
        await self.pool.copy_to_table("sink", source=memoryview(data), columns=names, format="csv")

    async def copy_out(self, sql):
        async def take(data):
            pieces.append(data)

        pieces = []
        await self.pool.copy_from_query(sql, output=take, format="csv")
        return b"".join(pieces)
