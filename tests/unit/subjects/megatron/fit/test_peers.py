from reftrain.subjects.megatron.fit.peers import all_groups


def test_groups_come_in_the_order_of_megatrons_own_examples():
    replicas = all_groups(24, [2, 3, 4], [False, True, False]).tolist()
    assert [replicas[0], replicas[1], replicas[7]] == [[0, 2, 4], [1, 3, 5], [19, 21, 23]]
    assert all_groups(8, [2, 2, 2], [True, False, True]).tolist() == [[0, 1, 4, 5], [2, 3, 6, 7]]
