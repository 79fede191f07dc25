//! The examples in docs/cuda.md, which the build script extracts.

macro_rules! example {
    ($name:ident, $($code:item)*) => {
        mod $name {
            $($code)*

            #[test]
            fn runs() {
                let _simulator = crate::Simulator::start(crate::Setup::gpus(2));
                main().unwrap();
            }
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/manual.rs"));
