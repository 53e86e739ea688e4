"""A site's rank in `mode: xgboost`."""

from typing import TYPE_CHECKING

from gpucheck.collectives.communicator import Communicator
from gpucheck.train.sites.rank import SiteRank
from gpucheck.train.sites.site import Place
from gpucheck.train.xgboost.settings import XgboostSettings

if TYPE_CHECKING:
    from gpucheck.train.xgboost.trainer import Boosting


class XgboostRank(SiteRank[XgboostSettings, "Boosting"]):
    def make_trainer(self, place: Place) -> "Boosting":
        from gpucheck.train.xgboost.trainer import Boosting

        return Boosting(self._settings, place, self._reporter)

    def train(self, trainer: "Boosting", comm: Communicator) -> None:
        trainer.run(self._world)
