;; SIMD versions of the loops in core/internal/kernel. They work in Go's memory.
(module
  (import "go" "memory" (memory 1))

  ;; equal reports whether two runs of $blocks × 16 bytes are the same.
  (func (export "equal") (param $a i32) (param $b i32) (param $blocks i32) (result i32)
    (local $diff v128)
    (loop $next
      (local.set $diff (v128.or (local.get $diff) (v128.xor (v128.load (local.get $a)) (v128.load (local.get $b)))))
      (local.set $a (i32.add (local.get $a) (i32.const 16)))
      (local.set $b (i32.add (local.get $b) (i32.const 16)))
      (br_if $next (local.tee $blocks (i32.sub (local.get $blocks) (i32.const 1)))))
    (i32.eqz (v128.any_true (local.get $diff)))))
