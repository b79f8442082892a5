"""Two releases of one app. The second makes every kind of change that a deploy must survive."""

from tests.support.releases import release_1, release_2

RELEASES = {"1": release_1, "2": release_2}  # by build id
