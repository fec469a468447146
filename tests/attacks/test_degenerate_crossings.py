import sepbench


def test_extraction_survives_crossings_that_fix_no_hyperplane():
    """A few huge cubes among empty ones: the crossings between real classes make a singular system."""
    rows = sepbench.benchmark("breast-cancer", "cube:scheme=A", eps=[0.05, 0.1, 0.2, 0.3], seed=1)
    assert (rows.adv_risk <= rows.adv_risk_certified).all()
