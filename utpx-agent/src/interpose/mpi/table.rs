//! Every function of MPI 3.1 that is given a buffer, or ends the use of one.
//!
//! Later functions are left out: programs test for those with weak symbols, and an export would
//! claim one that their MPI lacks.

use super::Effect::{Abandons, Completes, Ends, Starts, Uses};
use super::Event::{Attachment, Epoch, SendBuffer, Split, Window};
use super::Report::{All, AllIfFlag, Index, Indices};
use super::Requests::{Array, One};
use super::Until::{self, Complete, EachComplete, Ended, Return};
use super::buffer::{Buffer, Extent};
use super::entry::{Arg, exports};
use crate::runtime::access::Access::{self, Read, Write};

/// A buffer whose count and datatype follow it.
const fn items(access: Access, start: Arg) -> Buffer {
    counted(access, start, start + 1)
}

/// A buffer whose datatype follows `count`.
const fn counted(access: Access, start: Arg, count: Arg) -> Buffer {
    Buffer { start, extent: Extent::Items { count, datatype: count + 1 }, access }
}

/// A buffer whose size follows it.
const fn bytes(start: Arg) -> Buffer {
    Buffer { start, extent: Extent::Bytes(start + 1), access: Write }
}

const fn whole(access: Access, start: Arg) -> Buffer {
    Buffer { start, extent: Extent::Unknown, access }
}

const fn flushed(window: Arg, rank: Arg) -> Until {
    Ended(Epoch { window, rank: Some(rank) })
}

const SEND: &[Buffer] = &[items(Read, 0)];
const RECEIVE: &[Buffer] = &[items(Write, 0)];
const REDUCE: &[Buffer] = &[counted(Read, 0, 2), counted(Write, 1, 2)];
const REDUCE_SCATTER: &[Buffer] = &[whole(Read, 0), whole(Write, 1)];
const ALLGATHER: &[Buffer] = &[items(Read, 0), whole(Write, 3)];
const EXCHANGE: &[Buffer] = &[whole(Read, 0), whole(Write, 3)];
/// The same, with displacements for what is sent.
const EXCHANGE_V: &[Buffer] = &[whole(Read, 0), whole(Write, 4)];
/// Under `MPI_NO_OP` the origin's arguments are ignored.
const GET_ACCUMULATE: &[Buffer] = &[whole(Read, 0), items(Write, 3)];
const FILE_READ: &[Buffer] = &[items(Write, 1)];
const FILE_WRITE: &[Buffer] = &[items(Read, 1)];
const FILE_READ_AT: &[Buffer] = &[items(Write, 2)];
const FILE_WRITE_AT: &[Buffer] = &[items(Read, 2)];

exports! {
    Send | Bsend | Ssend | Rsend => Uses(SEND, Return);
    Isend | Ibsend | Issend | Irsend => Uses(SEND, Complete(6));
    Send_init | Bsend_init | Ssend_init | Rsend_init => Uses(SEND, EachComplete(6));
    Recv | Mrecv | Sendrecv_replace => Uses(RECEIVE, Return);
    Irecv => Uses(RECEIVE, Complete(6));
    Imrecv => Uses(RECEIVE, Complete(4));
    Recv_init => Uses(RECEIVE, EachComplete(6));
    Sendrecv => Uses(&[items(Read, 0), items(Write, 5)], Return);
    Buffer_attach => Uses(&[whole(Write, 0)], Ended(SendBuffer));
    Buffer_detach => Ends(SendBuffer);

    Start => Starts(One);
    Startall => Starts(Array);
    Wait => Completes(One, All);
    Test => Completes(One, AllIfFlag(1));
    Waitall => Completes(Array, All);
    Testall => Completes(Array, AllIfFlag(2));
    Waitany | Testany => Completes(Array, Index(2));
    Waitsome | Testsome => Completes(Array, Indices { count: 2, array: 3 });
    Request_free => Abandons;

    Bcast => Uses(RECEIVE, Return);
    Ibcast => Uses(RECEIVE, Complete(5));
    Reduce | Allreduce | Scan | Exscan => Uses(REDUCE, Return);
    Iallreduce | Iscan | Iexscan => Uses(REDUCE, Complete(6));
    Ireduce => Uses(REDUCE, Complete(7));
    Reduce_scatter | Reduce_scatter_block => Uses(REDUCE_SCATTER, Return);
    Ireduce_scatter | Ireduce_scatter_block => Uses(REDUCE_SCATTER, Complete(6));
    Allgather | Allgatherv | Neighbor_allgather | Neighbor_allgatherv => Uses(ALLGATHER, Return);
    Iallgather | Ineighbor_allgather => Uses(ALLGATHER, Complete(7));
    Iallgatherv | Ineighbor_allgatherv => Uses(ALLGATHER, Complete(8));
    Gather | Gatherv | Scatter | Alltoall | Neighbor_alltoall => Uses(EXCHANGE, Return);
    Ialltoall | Ineighbor_alltoall => Uses(EXCHANGE, Complete(7));
    Igather | Iscatter => Uses(EXCHANGE, Complete(8));
    Igatherv => Uses(EXCHANGE, Complete(9));
    Scatterv | Alltoallv | Alltoallw | Neighbor_alltoallv | Neighbor_alltoallw
        => Uses(EXCHANGE_V, Return);
    Iscatterv | Ialltoallv | Ialltoallw | Ineighbor_alltoallv | Ineighbor_alltoallw
        => Uses(EXCHANGE_V, Complete(9));

    Win_create => Uses(&[bytes(0)], Ended(Window(5)));
    Win_free => Ends(Window(0));
    Win_attach => Uses(&[bytes(1)], Ended(Attachment { window: 0, base: 1 }));
    Win_detach => Ends(Attachment { window: 0, base: 1 });
    Put => Uses(SEND, flushed(7, 3));
    Get => Uses(RECEIVE, flushed(7, 3));
    Accumulate => Uses(SEND, flushed(8, 3));
    Get_accumulate => Uses(GET_ACCUMULATE, flushed(11, 6));
    Fetch_and_op => Uses(&[whole(Read, 0), whole(Write, 1)], flushed(6, 3));
    Compare_and_swap => Uses(&[whole(Read, 0), whole(Read, 1), whole(Write, 2)], flushed(6, 4));
    Rput => Uses(SEND, Complete(8));
    Rget => Uses(RECEIVE, Complete(8));
    Raccumulate => Uses(SEND, Complete(9));
    Rget_accumulate => Uses(GET_ACCUMULATE, Complete(12));
    Win_fence => Ends(Epoch { window: 1, rank: None });
    Win_complete | Win_unlock_all | Win_flush_all | Win_flush_local_all
        => Ends(Epoch { window: 0, rank: None });
    Win_unlock | Win_flush | Win_flush_local => Ends(Epoch { window: 1, rank: Some(0) });

    File_read | File_read_all | File_read_shared | File_read_ordered => Uses(FILE_READ, Return);
    File_write | File_write_all | File_write_shared | File_write_ordered
        => Uses(FILE_WRITE, Return);
    File_read_at | File_read_at_all => Uses(FILE_READ_AT, Return);
    File_write_at | File_write_at_all => Uses(FILE_WRITE_AT, Return);
    File_iread | File_iread_all | File_iread_shared => Uses(FILE_READ, Complete(4));
    File_iwrite | File_iwrite_all | File_iwrite_shared => Uses(FILE_WRITE, Complete(4));
    File_iread_at | File_iread_at_all => Uses(FILE_READ_AT, Complete(5));
    File_iwrite_at | File_iwrite_at_all => Uses(FILE_WRITE_AT, Complete(5));
    File_read_all_begin | File_read_ordered_begin => Uses(FILE_READ, Ended(Split));
    File_write_all_begin | File_write_ordered_begin => Uses(FILE_WRITE, Ended(Split));
    File_read_at_all_begin => Uses(FILE_READ_AT, Ended(Split));
    File_write_at_all_begin => Uses(FILE_WRITE_AT, Ended(Split));
    File_read_all_end | File_read_ordered_end | File_read_at_all_end
        | File_write_all_end | File_write_ordered_end | File_write_at_all_end => Ends(Split);
}
