//! Programs that must not compile. Each has a twin that does, so that it fails for the right reason.
//! Only nightly's rustdoc also checks the error's code.

macro_rules! twins {
    ($($name:ident, $code:literal: $rejected:literal, $accepted:literal;)*) => {$(
        #[doc = twins!(@example concat!("compile_fail,", $code), $rejected)]
        #[doc = twins!(@example "", $accepted)]
        struct $name;
    )*};
    (@example $attributes:expr, $body:literal) => {
        concat!(
            "```", $attributes, "\n",
            "use ruccl_inprocess::{ReduceOp::Sum, *};\n",
            "fn program(comm: Comm, mut a: Vec<f32>, mut b: Vec<f32>) -> Result<()> {\n",
            $body,
            "\nOk(()) }\n```"
        )
    };
}

twins! {
    OutputThatIsTheInput, "E0502":
    "comm.all_reduce_into(&a, &mut a, Sum)?;",
    "comm.all_reduce_into(&a, &mut b, Sum)?;";

    InputInsideTheOutput, "E0502":
    "comm.all_gather(&a[..2], &mut a[..])?;",
    "comm.all_gather_in_place(&mut a[..])?;";

    BatchThatReceivesWhatItSends, "E0502":
    "comm.batch().send(&a, 1, 0).recv(&mut a, 1, 0).run()?;",
    "comm.batch().send(&a, 1, 0).recv(&mut b, 1, 0).run()?;";

    OutputOfAnotherType, "E0271":
    "comm.all_gather(&a, &mut [0f64; 4])?;",
    "comm.all_gather(&a, &mut [0f32; 4])?;";

    ElementThatIsNotPlainData, "E0277":
    "comm.broadcast(&mut [String::new()], 0)?;",
    "comm.broadcast(&mut [0u8], 0)?;";

    SharedBufferAsAnOutput, "E0277":
    "comm.nonblocking().recv(std::sync::Arc::new(a), 1, 0);",
    "comm.nonblocking().send(std::sync::Arc::new(a), 1, 0);";

    BorrowedBufferOutsideAScope, "E0597":
    "comm.nonblocking().all_reduce(&mut a, Sum);",
    "comm.nonblocking().all_reduce(a, Sum);";

    UnscopedCallsPassedOffAsScoped, "E0597":
    "let calls: Nonblocking<'_, _> = comm.nonblocking(); calls.send(&a, 1, 0);",
    "let calls: Nonblocking<'_, _> = comm.nonblocking(); calls.send(a, 1, 0);";

    BufferUsedWhileARequestOwnsIt, "E0382":
    "let request = comm.nonblocking().all_reduce(a, Sum); a.fill(0.0);",
    "let request = comm.nonblocking().all_reduce(a, Sum); request.wait()?.0.fill(0.0);";

    BufferReadWhileAScopeWritesIt, "E0502":
    "comm.scope(|scope| { scope.recv(&mut a, 1, 0); Ok(a[0]) })?;",
    "comm.scope(|scope| { scope.send(&a, 1, 0); Ok(a[0]) })?;";

    BufferWrittenAfterItsRequestIsForgotten, "E0502":
    "comm.scope(|scope| { std::mem::forget(scope.send(&a, 1, 0)); a.clear(); Ok(()) })?;",
    "comm.scope(|scope| { std::mem::forget(scope.send(&a, 1, 0)); Ok(()) })?; a.clear();";

    BufferThatDiesInsideTheScope, "E0597":
    "comm.scope(|scope| { let c = [0u8]; scope.send(&c, 1, 0); Ok(()) })?;",
    "let c = [0u8]; comm.scope(|scope| { scope.send(&c, 1, 0); Ok(()) })?;";

    BufferDroppedWhileAScopeBorrowsIt, "E0505":
    "let lent = &a; comm.scope(|scope| { scope.send(lent, 1, 0); drop(a); Ok(()) })?;",
    "let lent = &a; comm.scope(|scope| { scope.send(lent, 1, 0); Ok(()) })?; drop(a);";

    ScopeThatEscapes, "E0521":
    "let mut kept = None; comm.scope(|scope| Ok(kept = Some(scope)))?;",
    "let mut kept = None; comm.scope(|scope| Ok(kept = Some(scope.barrier())))?;";

    RanksThatShareAMutableVariable, "E0596":
    "World::cpu(2).run(|comm| comm.all_reduce(&mut a, Sum))?;",
    "World::cpu(2).run(|comm| comm.all_reduce(&mut a.clone(), Sum))?;";
}
