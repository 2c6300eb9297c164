"""What a module, a network, a layer and a data module may offer koja, and what koja hands them."""
