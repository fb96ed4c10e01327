"""Messages between hosts, off the devices.

JAX has no public way to do this, so this module alone uses the key-value store of its coordination
service, as Orbax does.
"""

import itertools
import json
import time
from collections.abc import Callable
from typing import Any, final

import jax
from jax._src import distributed

from jaxrebatch.runtime.threads import Closed

_POLL_MILLISECONDS = 200
# Hosts start their iterators in the same order, so this names each one's channel alike on all.
_channels = itertools.count()


class HostError(RuntimeError):
    """Another host failed or went silent. Restart the job from its last checkpoint.

    >>> try:
    ...     steps = list(jr.range(4).batch(4).distribute(timeout=60))
    ... except jr.HostError as error:
    ...     raise SystemExit(f"restart needed: {error}")
    """


@final
class Channel:
    """Rounds in which every host makes an offer, and host 0 answers each with the decision."""

    def __init__(self, timeout: float, is_awaited: Callable[[], bool]) -> None:
        self._store: Any = distributed.global_state.client
        self._prefix = f"jaxrebatch/{next(_channels)}"
        self._host, self._hosts = jax.process_index(), jax.process_count()
        self._timeout, self._is_awaited = timeout, is_awaited
        self._rounds = itertools.count()
        self.closed = False

    def agree(self, offer: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """`decide` of all hosts' offers, which are JSON."""
        folder = f"{self._prefix}/{next(self._rounds)}"
        try:
            return self._round(folder, json.dumps(offer), decide)
        except jax.errors.JaxRuntimeError as error:
            raise HostError(
                "distribute: host 0, which coordinates the hosts, does not answer. Look at its "
                "log, and restart the job from the last checkpoint."
            ) from error

    def _round(self, folder: str, offer: str, decide: Callable[[list[Any]], Any]) -> Any:
        store = self._store
        keys = [f"{folder}/offers/{self._host}", f"{folder}/answers/{self._host}"]
        store.key_value_set(keys[0], offer)
        try:
            if self._host:
                return json.loads(self._wait(folder, keys[1]))
            others = range(1, self._hosts)
            offers = [offer, *(self._wait(folder, f"{folder}/offers/{host}") for host in others)]
            answer = json.dumps(decide(list(map(json.loads, offers))))
            for host in others:
                store.key_value_set(f"{folder}/answers/{host}", answer)
            # A host withdraws its offer before its answer, so one of us deletes every answer.
            for host in set(others) - self._offering(folder):
                store.key_value_delete(f"{folder}/answers/{host}")
            return json.loads(answer)
        except HostError:
            keys = []  # The offer stays, so that other hosts do not take this one for silent.
            raise
        finally:
            for key in keys:
                store.key_value_delete(key)

    def _offering(self, folder: str) -> set[int]:
        entries = self._store.key_value_dir_get(f"{folder}/offers/")
        return {int(key.rpartition("/")[2]) for key, _ in entries}

    def _wait(self, folder: str, key: str) -> str:
        since = time.monotonic()
        while not self.closed:
            try:
                return str(self._store.blocking_key_value_get(key, _POLL_MILLISECONDS))
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise
            # Reading ahead may wait for any time, as while the training loop evaluates.
            since = since if self._is_awaited() else time.monotonic()
            if time.monotonic() - since > self._timeout:
                silent = sorted(set(range(self._hosts)) - self._offering(folder)) or [0]
                raise HostError(
                    f"distribute: {', '.join(f'host {host}' for host in silent)} did not answer "
                    f"within {self._timeout:g} s. Every host must iterate the same loaders in the "
                    "same order. If it is only slow, raise timeout=."
                )
        raise Closed
