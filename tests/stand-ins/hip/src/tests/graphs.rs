use super::*;

#[test]
fn captured_work_runs_at_each_launch_and_only_then() {
    on("7.1.1").passes(|| {
        let (stream, host, memory) = (stream(), host_malloc(), malloc());
        let graph = capture(stream, || {
            copy(memory, host, BYTES, stream);
            increment(memory, stream)
        });
        assert_eq!(read(memory, stream), 0xff);
        for value in [3, 8] {
            // SAFETY: it is host memory, which no queued work uses.
            unsafe { (host as *mut u8).write(value) };
            ok(hipGraphLaunch(graph, stream));
            assert_eq!(read(memory, stream), value + 1);
        }
        assert_eq!(details("graph_launch"), ["copy h2d, kernel increment"; 2]);
        assert_eq!((details("launch").len(), details("replay_node").len()), (1, 4));
    });
}

#[test]
fn a_graph_may_outlive_its_memory_but_not_be_launched_again() {
    let free_under_graph = || {
        let (stream, memory) = (stream(), malloc());
        let graph = capture(stream, || increment(memory, stream));
        ok(hipFree(memory));
        assert_eq!(details("graph_outlives_memory"), ["hipFree"]);
        graph
    };
    on("7.1.1").passes(|| ok(hipGraphExecDestroy(free_under_graph())));
    on("7.1.1").violates("no live allocation", || ok(hipGraphLaunch(free_under_graph(), stream())));
    on("7.1.1").violates("given up", || {
        let (stream, host, memory) = (stream(), host_malloc(), malloc());
        // SAFETY: the point is that the launch misses the memory.
        let graph = capture(stream, || unsafe { hipMemcpyAsync(memory, host, 1, 4, stream) });
        ok(hipHostFree(host) | hipGraphLaunch(graph, stream));
    });
}

#[test]
fn replays_that_share_memory_must_be_ordered() {
    on("7.1.1").violates("races with kernel increment", || {
        let (first, scratch) = (stream(), malloc());
        let graphs = [(); 2].map(|()| capture(first, || increment(scratch, first)));
        ok(hipGraphLaunch(graphs[0], first) | hipGraphLaunch(graphs[1], stream()));
    });
}

#[test]
fn a_destroyed_graph_finishes_its_launch_and_takes_no_other() {
    on("7.1.1").violates("destroyed", || {
        let (stream, memory) = (stream(), malloc());
        let graph = capture(stream, || increment(memory, stream));
        ok(hipGraphLaunch(graph, stream) | hipGraphExecDestroy(graph));
        assert_eq!(read(memory, stream), 0);
        hipGraphLaunch(graph, stream);
    });
}

#[test]
fn a_test_can_refuse_a_launch_or_leave_a_node_out_of_it() {
    on("7.1.1").passes(|| {
        let (stream, memory) = (stream(), malloc());
        let graph = capture(stream, || increment(memory, stream));
        for (point, status) in [("graph_launch", Error::InvalidValue as Status), ("replay_node", 0)]
        {
            let _rule = inject(point, Action::Fail);
            assert_eq!((hipGraphLaunch(graph, stream), read(memory, stream)), (status, 0xff));
        }
    });
}
