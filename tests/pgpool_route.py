"""The tests that also run through Pgpool-II. All of them would take too long."""

THROUGH_PGPOOL = {
    f"test_{name}"
    for name in (
        # Tenants and isolation
        "nothing_carries_over",
        "concurrent_tenants_see_only_their_own_rows",
        "a_cached_statement_is_not_shaped_by_another_tenants_schema",
        "a_statement_cached_for_one_role_is_not_used_for_another",
        "the_calls_give_what_asyncpg_gives",
        "an_error_at_commit_is_raised",
        "modes_apply",
        "one_that_fails_keeps_its_block_from_running_and_aborts_nothing",
        "they_apply_inside_and_the_earlier_ones_after_it",
        # Cancellation
        "cancelled_mid_statement_stops_the_query_and_keeps_the_connection",
        "cancelled_during_commit_waits_and_exits_normally",
        # Lost commits and the fence
        "single_calls_batches_and_tickets_are_settled",
        "run_transaction_repeats_only_what_was_rolled_back",
        "a_deposed_leader_commits_nothing",
        # executemany and batches
        "executemany_is_all_or_nothing_and_takes_a_generator",
        "executemany_that_stops_half_way_dooms_the_transaction",
        "a_batch_gives_each_statements_rows_status_and_notices",
        # Cursors
        "a_cursor_fetches_only_what_is_asked_for_and_may_be_abandoned",
        "cursors_and_statements_interleave",
        "a_closed_cursor_lets_go_of_its_table",
        # COPY
        "many_records_arrive_even_from_a_reused_list",
        "the_arguments_of_a_copied_query_stay_data",
        "a_copy_that_waits_for_its_source_can_be_cancelled",
        # Savepoints
        "a_rolled_back_savepoint_lets_the_transaction_go_on_with_its_settings",
        "a_failed_set_in_a_savepoint_gives_the_servers_error",
        "a_savepoint_that_swallows_an_error_is_undone_and_says_so",
    )
}
