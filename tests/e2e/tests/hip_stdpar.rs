//! A program that ROCm 7's own compiler has built from standard C++.

use e2e::Hip;

e2e::main!();

const ELEMENTS: u64 = 1 << 18;
const ROUNDS: u64 = 10;

#[e2e::test(rocm7)]
fn large_vectors_stay_on_the_device_beside_a_small_one(hip: &Hip) {
    let flags = hip.stdpar_flags().unwrap();
    let flags = flags.iter().map(String::as_str).chain(["--hipstdpar-interpose-alloc", "-w"]);
    let program = e2e::or_fail(hip.program("hip/real_stdpar.hip").flags(flags).build());
    let [plain, mirrored] =
        [hip.run(&program), hip.run(&program).preloaded()].map(|it| it.finish());

    // Each element gains 1 and twice its factor. The first factor grows by 1 in each round.
    let factors = ROUNDS * (1 + 2 + 3 + 4) + ROUNDS * (ROUNDS - 1) / 2;
    let sum = format!("{}\n", ELEMENTS * ROUNDS + ELEMENTS / 4 * 2 * factors);
    assert_eq!([&plain, &mirrored].map(|it| &it.assert_success().stdout), [&sum; 2]);
    let one_operand = ROUNDS * ELEMENTS * 8;
    let over_pcie = [&plain, &mirrored].map(|it| it.simulator.get("link_kernel"));
    assert_eq!(over_pcie, [4 * one_operand, one_operand], "{mirrored}");
    let counts = ["mirrored", "demoted"].map(|name| mirrored.agent.get(name));
    assert_eq!((counts, mirrored.stderr.as_str()), ([3, 0], ""), "{mirrored}");
    assert!(mirrored.agent.get("bytes_up") <= 3 * ELEMENTS * 8 + 4096, "{mirrored}");
}
