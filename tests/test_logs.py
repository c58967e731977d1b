"""A child's log records come out as if they had been logged in the parent."""

import pytest
from helpers import need

HEAD = """
import logging, logging.handlers, queue, sys, gpupool
log = logging.getLogger("app")
def in_worker(task):
    with gpupool.Pool(1) as pool:
        pool.apply(task)
def in_process(task):
    process = gpupool.Process(target=task)
    process.start()
    process.join()
def talk():
    log.warning("private %s", "text")
    log.warning("public %s", "text")
"""
BOTH_SIDES = """
import logging
log = logging.getLogger("app")
log.addHandler(logging.StreamHandler())
def sign(record):
    record.msg += "!"
    return True
log.addFilter(sign)
"""


@pytest.mark.parametrize("face", ["in_worker", "in_process"])
def test_a_loggers_filter_sees_each_record_once_and_only_its_own(script, face):
    done = script(f"""{HEAD}
seen = []
log.addFilter(lambda record: seen.append(record.args) or "private" not in record.msg)
log.addHandler(logging.StreamHandler(sys.stdout))
logging.basicConfig(format="%(message)s")
{face}(lambda: (talk(), log.getChild("part").warning("private part")))
assert seen == [("text",), ("text",)], seen
""")
    assert done.stdout == done.stderr == "public text\nprivate part\n"


def test_a_filter_applies_with_no_handler_at_all(script):
    done = script(f"{HEAD}\nlog.addFilter(lambda record: 'private' not in record.msg)\nin_worker(talk)")
    assert done.stderr == "public text\n"


def test_a_filter_that_is_added_after_the_pool_started_applies(script):
    done = script(f"""{HEAD}
log.addHandler(logging.StreamHandler())
with gpupool.Pool(1) as pool:
    pool.apply(int)
    log.addFilter(lambda record: "private" not in record.msg)
    pool.apply(talk)
""")
    assert done.stderr == "public text\n"


@pytest.mark.parametrize(("check", "expected"), [("", ["private", "public"]), ("private", ["public"])])
def test_what_a_module_adds_on_both_sides_acts_once(script, tmp_path, check, expected):
    (tmp_path / "both.py").write_text(BOTH_SIDES)
    done = script(f"""{HEAD}
import both
if {check!r}:
    log.addFilter(lambda record: {check!r} not in record.msg)
in_worker(lambda: (both.log, talk()))
""")
    assert done.stderr.splitlines() == [f"{word} text!" for word in expected]


def test_a_workers_own_handlers_do_not_silence_the_parents(script, tmp_path):
    done = script(f"""{HEAD}
log.addHandler(logging.FileHandler("parent.log"))
log.addHandler(logging.StreamHandler(sys.stdout))
def task():
    log.addHandler(logging.FileHandler("worker.log"))
    log.addHandler(logging.StreamHandler(sys.stderr))
    log.addHandler(logging.handlers.QueueHandler(queue.Queue()))
    log.addHandler(strict := logging.StreamHandler(sys.stdout))
    strict.setLevel(logging.ERROR)
    log.warning("once")
in_worker(task)
""")
    files = [(tmp_path / name).read_text() for name in ("parent.log", "worker.log")]
    assert [done.stdout, done.stderr, *files] == ["once\n"] * 4


def test_the_records_of_a_workers_own_pool_come_through(script):
    done = script(f"{HEAD}\nlog.addHandler(logging.StreamHandler(sys.stdout))\nin_worker(lambda: in_worker(talk))")
    assert (done.stdout, done.stderr) == ("private text\npublic text\n", "")


@pytest.mark.parametrize("change", ["addFilter(lambda record: record.msg != 'private')", "setLevel('ERROR')"])
def test_the_script_may_make_a_modules_handler_stricter(script, tmp_path, change):
    (tmp_path / "library.py").write_text(
        "import logging\n"
        "log, handler = logging.getLogger('library'), logging.FileHandler('library.log')\n"
        "log.addHandler(handler)\n"
        "def work(): log.warning('private'); log.error('public')\n"
    )
    script(f"""
        import gpupool, library
        library.handler.{change}
        with gpupool.Pool(1) as pool:
            pool.apply(library.work)
    """)
    assert (tmp_path / "library.log").read_text() == "public\n"


def test_a_loggers_filter_may_test_the_exception(script):
    done = script("""
        import logging, gpupool
        logging.basicConfig()
        logging.root.addFilter(lambda record: not isinstance(record.exc_info[1], KeyError))

        def task(error):
            try:
                raise error
            except Exception:
                logging.exception("failed")

        with gpupool.Pool(1) as pool:
            pool.map(task, [KeyError("noise"), ValueError("signal")])
    """)
    assert "noise" not in done.stderr and "in task" in done.stderr and "ValueError: signal" in done.stderr


def test_a_mapping_of_any_class_formats_and_a_logger_can_be_disabled_late(script):
    done = script(f"""{HEAD}
import collections
logging.basicConfig(format="%(message)s")
with gpupool.Pool(1) as pool:
    pool.apply(lambda: log.warning("%(loss).2f", collections.OrderedDict(loss=1)))
    log.disabled = True
    pool.apply(talk)
""")
    assert done.stderr == "1.00\n"


def test_a_filter_that_raises_is_reported_and_the_pool_goes_on(script):
    done = script(f"{HEAD}\nlog.addFilter(lambda record: 'public' in record.msg or 1 / 0)\nin_worker(talk)")
    assert done.stderr.endswith("ZeroDivisionError: division by zero\npublic text\n")


@pytest.mark.parametrize("face", ["in_worker", "in_process"])
def test_what_a_childs_fork_logs_and_prints_is_not_lost(script, face):
    done = script(f"""{HEAD}
import io, os
logging.basicConfig(format="%(message)s")
sys.stdout = io.StringIO()
def fork():
    if not (pid := os.fork()):
        log.error("logged"), print("printed")
        os._exit(0)
    os.waitpid(pid, 0)
{face}(fork)
""")
    assert (done.stdout, done.stderr.splitlines()[-1]) == ("printed\n", "logged")


@pytest.mark.parametrize("logger", ["library", "library.part"])
def test_a_librarys_import_does_not_undo_the_level_that_the_script_set(script, tmp_path, logger):
    (tmp_path / "library.py").write_text(
        f"import logging\nlog = logging.getLogger({logger!r})\nlog.setLevel('INFO')\nlog.propagate = False"
    )
    script(f"""{HEAD}
import library
library.log.setLevel("ERROR")
library.log.propagate = True
def state():
    import library
    return library.log.level, library.log.propagate, library.log.isEnabledFor(logging.INFO)
with gpupool.Pool(1, script_mode="bare") as pool:
    assert pool.apply(state) == state()
""")


def test_a_record_keeps_its_numbers_and_the_name_of_its_level(script):
    need("numpy")
    done = script(f"""{HEAD}
import numpy
logging.addLevelName(35, "NOTICE")
logging.basicConfig(format="%(levelname)s %(loss).2f %(loss)s %(step)03d")
in_worker(lambda: log.log(35, "", extra={{"loss": numpy.float32(0.1), "step": numpy.int64(7)}}))
""")
    assert done.stderr == "NOTICE 0.10 0.1 007\n"


def test_a_filter_that_raises_on_gpupools_own_records_stops_nothing(script):
    done = script(f"""{HEAD}
import os
logging.basicConfig(level="DEBUG")
logging.root.handlers[0].addFilter(lambda record: record.user)
with gpupool.Pool(1) as pool:
    [death] = pool.map(os._exit, [3], return_exceptions=True)
    assert death.exitcode == 3 and pool.apply(abs, [-1]) == 1
process = gpupool.Process(target=os._exit, args=[3])
process.start()
process.join()
assert process.exitcode == 3
""")
    assert "no attribute 'user'" in done.stderr
