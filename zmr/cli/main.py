"""The `zmr` command."""

import atexit
import gc
import signal
import sys


def main() -> None:
    """Run the subcommand in `sys.argv`, and exit with its status."""
    # Imports create many objects and no garbage, so collections during startup and at exit would only add latency.
    gc.disable()
    atexit.register(gc.freeze)
    try:  # The imports take long enough to be interrupted by Ctrl-C.
        from zmr.cli import cache_commands, cat_command, cluster_commands, environment, job_commands, plan_command
        from zmr.cli.app import create_app, run_app

        app = create_app("zmr", "MapReduce for Python, on this machine or a cluster.")
        app.command(job_commands.submit_job, name="submit", sort_key=1)
        app.command(plan_command.plan_job, name="plan", sort_key=2)
        app.command(cat_command.print_records, name="cat", sort_key=3)
        app.command(job_commands.replay_record, name="replay", sort_key=4)
        app.command(cluster_commands.print_status, name="status", sort_key=5)
        app.command(cluster_commands.wait_for_job, name="wait", sort_key=5)
        app.command(cluster_commands.print_workers, name="workers", sort_key=6)
        app.command(cluster_commands.print_logs, name="logs", sort_key=7)
        app.command(cluster_commands.cancel_job, name="cancel", sort_key=8)
        app.command(cluster_commands.print_dashboard_url, name="page", sort_key=9)
        app.command(cluster_commands.generate_keys, name="keygen", sort_key=10)
        cache_app = create_app("cache", "List or prune the entries of a --cache-directory.")
        cache_app.sort_key = 4.5
        cache_app.command(cache_commands.list_entries, name="list")
        cache_app.command(cache_commands.prune_entries, name="prune")
        app.command(cache_app)
        app.command(environment.continue_after_restart, name=environment.RESTART_COMMAND, show=False)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    gc.freeze()
    gc.enable()
    run_app(app)
