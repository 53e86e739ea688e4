"""A rank that is a site. Training begins only once every site has its rows and a working device."""

import os
from typing import TYPE_CHECKING

from gpucheck.collectives.mpi import gather_numbers, gather_records
from gpucheck.model.causes import Cause
from gpucheck.model.errors import InputError
from gpucheck.model.findings import Finding
from gpucheck.train import protocol
from gpucheck.train.protocol import mishap_of
from gpucheck.train.rank import TrainRank
from gpucheck.train.sites.settings import ParamservSettings, SiteSettings, XgboostSettings

if TYPE_CHECKING:
    from gpucheck.train.sites.site import Place, Trainer


class SiteRank(TrainRank):
    def run(self) -> None:
        if (trainer := self._validate(self._share_checkpoint())) is None:
            return
        from gpucheck.train.sites.site import StopError

        with self._context.connect(self._world) as comm:
            if not self._all_reduce_is_right(comm, self._world):
                return
            rows = trainer.holding.train.rows
            self._emit(protocol.SiteStarted(self._rank, rows, trainer.is_on_gpu))
            if self._rank == 0:
                self._emit(protocol.Started(trainer.describe()))
            with self._training():
                try:
                    trainer.run(comm, self._world)
                except StopError as stop:
                    if self._rank == 0:
                        self._emit(protocol.Stopped(stop.cause, stop.reason, stop.fix))

    def notice(self, finding: Finding) -> None:
        self._emit(protocol.Noticed(finding))

    def site_done(self, pushes: int, late_pushes: int, finished_s: float) -> None:
        self._emit(protocol.SiteDone(self._rank, pushes, late_pushes, finished_s))

    def _validate(self, saved: bytes) -> "Trainer | None":
        from gpucheck.train.sites.site_schema import Holding, SiteSchema

        trainer = None
        try:
            trainer = self._load()
        except (Exception, SystemExit) as error:
            self._emit(protocol.Validated(self._rank, mishap_of(error)))
        self.begin("waiting for the other sites' rows")
        holdings = gather_records(self._world, trainer.holding if trainer else None, Holding)
        if trainer is None or None in holdings:
            return None

        self.begin("a trial on the site's own rows")
        mishap = None
        try:
            trainer.prepare(SiteSchema(list(filter(None, holdings))), saved)
        except (Exception, SystemExit) as error:
            mishap = mishap_of(error)
        self._emit(protocol.Validated(self._rank, mishap))
        self.begin("waiting for the other devices' validation")
        return None if gather_numbers(self._world, [mishap is not None]).any() else trainer

    def _load(self) -> "Trainer":
        self.begin("loading the libraries and the site's rows")
        from gpucheck.train.sites.site import unclaimed_file

        settings = self._order.settings
        assert isinstance(settings, SiteSettings)
        place = self._place(settings)
        if path := unclaimed_file(settings, place):
            summary = f"{path} is not trained on: there are only {place.site_count} sites"
            fix = "Add a rank for it, or name the sites in a `sites:` map"
            self.notice(Finding(Cause.SITE_UNUSED, "warn", [], summary, fix=fix))
        try:
            if isinstance(settings, XgboostSettings):
                from gpucheck.train.xgboost.trainer import Boosting

                return Boosting(settings, place, self)
            from gpucheck.train.paramserv.trainer import Paramserv

            assert isinstance(settings, ParamservSettings)
            return Paramserv(settings, place, self)
        except InputError as error:
            raise InputError(f"site {place.name}: {error.args[0]}", *error.args[1:]) from None

    def _place(self, settings: SiteSettings) -> "Place":
        from gpucheck.train.sites.site import Place

        job, name = self._job, self._order.sites[self._rank]
        return Place(
            name=name,
            number=sorted(settings.sites).index(name) if settings.sites else self._rank,
            rank=self._rank,
            site_count=job.world_size,
            gpu=job.gpus[self._rank],
            has_nccl=job.backend == "nccl",
            first_address=self._order.first_address,
            cores=max(
                1, len(os.sched_getaffinity(0)) // max(len(job.gpus), job.ranks_sharing_memory)
            ),
        )
